"""A stand-in for Intel's Gaudi SDK. Modules with a leading underscore are not its API."""
