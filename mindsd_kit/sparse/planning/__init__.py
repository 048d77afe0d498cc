"""What the methods share: the arrangement of tokens, the blocks' statistics, and the error limit."""
