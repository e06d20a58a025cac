"""Schedules that need no tuning, which the estimators call; and distillation."""
