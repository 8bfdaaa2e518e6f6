"""What a norm is: its options, its operands, its reference and its device."""
