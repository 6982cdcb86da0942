"""The fault simulator: seeded schedules of failures, checked against the promises."""
