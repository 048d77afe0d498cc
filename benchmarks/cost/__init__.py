"""What a call would cost on a device that is not here: counted on meta tensors, and timed by stated rates."""
