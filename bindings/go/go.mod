module kvferry

go 1.22
