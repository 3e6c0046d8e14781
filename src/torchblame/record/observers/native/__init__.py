"""The recorder written in C++, built on first use."""
