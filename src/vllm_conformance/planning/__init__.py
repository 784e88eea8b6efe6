"""Which cases exist: requirements, features, profiles, selectors and shards."""
