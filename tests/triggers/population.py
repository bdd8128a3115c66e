TRIGGERS = {
    "population-unknown": {},
}
