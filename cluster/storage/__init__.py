"""Bytes on disks and object stores."""
