"""The published methods, as plug-ins for the relightbench runner."""
