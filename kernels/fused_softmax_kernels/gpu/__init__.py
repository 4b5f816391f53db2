"""The Triton backend. Its entry point is `launch.Launch`."""
