"""What the back ends share: a call's geometry, tuned plans and the last sum."""
