"""Writes an adapter as a folder that peft loads. peft is not needed for that."""
