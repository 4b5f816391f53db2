"""What the tests share: the references, inputs, and stand-ins for a GPU."""
