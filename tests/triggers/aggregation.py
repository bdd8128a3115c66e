TRIGGERS = {
    "capped-needs-cap": {"aggregation.weighting": "capped"},
}
