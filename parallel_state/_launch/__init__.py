"""From what a launcher leaves in the environment to a world group."""
