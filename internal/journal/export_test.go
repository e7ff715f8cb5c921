package journal

var (
	AppendFrame = appendFrame
	Scan        = scan
)
