"""The ways to apply a blur. Each is an `Engine`, and `choice.choose_engine` picks among them."""
