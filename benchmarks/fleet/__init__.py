"""Routing quality: the shipped picker and its peers, over simulated engines in virtual time."""
