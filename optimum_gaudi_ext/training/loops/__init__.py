"""`GaudiAccelerator`, for hand-written loops."""
