"""Trains a small model, kills it, resumes it on other ranks, and compares it with a run that never stopped."""
