"""The program that `torchblame demo` profiles. It runs as a script; nothing imports it."""
