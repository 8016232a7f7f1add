"""What the device needs around one training or evaluation step."""
