"""Trains, runs and scores any method through one plug-in interface."""
