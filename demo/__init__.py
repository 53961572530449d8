"""Training and judging the demo model that ships in hydit/demo_model. Not part of the installed package."""
