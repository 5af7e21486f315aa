from stand_in import on_import

on_import()
