"""Ways to judge a fitted model against data."""
