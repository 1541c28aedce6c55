"""The classic public datasets, which are downloaded on first use."""
