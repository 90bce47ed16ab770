"""A model with bars or a large category: its rows in the keyed form, and its answers to events."""
