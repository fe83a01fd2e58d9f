"""Hugging Face's GPT-2 and Llama checkpoints in tensor-parallel layers."""
