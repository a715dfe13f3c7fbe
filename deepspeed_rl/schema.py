from .config.schema import write_files

if __name__ == "__main__":
    write_files()
