"""What a batch holds: column specs, resolved into the fields of a window and a program that gathers them."""
