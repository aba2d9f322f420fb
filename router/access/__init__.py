"""Decides who may call a router and how much, and records what they did."""
