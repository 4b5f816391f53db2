"""The public functions: they check their arguments, and put them in the operations' terms."""
