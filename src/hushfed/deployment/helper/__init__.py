"""The second server of secure aggregation with a helper, and how the others reach it."""
