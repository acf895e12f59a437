"""`parallel`: plain arrays in and out, tensors inside."""
