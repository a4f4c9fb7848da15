"""The dataset functions of two research scripts, under their own names."""
