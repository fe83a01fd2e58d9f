"""What acts on a whole model: gradients, pipelines and stored state."""
