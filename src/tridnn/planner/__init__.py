"""From a problem to a cached Plan, and the reasons for that choice."""
