"""Blocks, their fragments on each rank, the plan that moves them, and the engine that runs it."""
