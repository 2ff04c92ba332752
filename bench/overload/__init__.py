"""One key overloads a service that has little memory, and another tenant goes on."""
