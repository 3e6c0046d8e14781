"""The recorder written in C++, which comes with a wheel or is built on first use."""
