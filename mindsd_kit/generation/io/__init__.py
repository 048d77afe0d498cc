"""Reads prompts files and media, and writes results."""
