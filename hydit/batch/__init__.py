"""Prompt files, made into pictures and resumed after any interruption."""
