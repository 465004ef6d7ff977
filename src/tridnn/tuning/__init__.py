"""The search for the quickest right answer: redzones, verification, timing and records."""
