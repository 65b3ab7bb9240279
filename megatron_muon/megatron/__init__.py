"""The Megatron front end: the only code that touches Megatron's private names."""
