"""Context parallelism: a row's tokens are split over the ranks."""
