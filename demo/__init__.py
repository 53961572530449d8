"""Training and judging the models in hydit/demo_model and hydit/demo_klein. Not part of the installed package."""
