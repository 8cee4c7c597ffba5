"""The test tiers that need a build or an environment of their own."""
