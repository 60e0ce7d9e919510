from byways._cli import main

main()
