"""Each operation's autograd Function, its custom operator, and the choice between them."""
