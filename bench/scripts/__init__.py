"""Entry points: `pytest bench/scripts` runs test_speed.py, and `python -m` runs the others."""
