package socket

import (
	"errors"
	"io"
)

// joinBytes is the most that Join reads at once.
const joinBytes = 128 << 10

// Join passes bytes both ways, and each side's end to the other, until both have ended or one fails. It then closes both.
// Unlike io.Copy it holds no buffer and no pipe while it waits.
func Join(a, b *Conn) {
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		forward(b, a)
	}()
	forward(a, b)
	<-ended
	_, _ = a.Close(), b.Close()
}

func forward(dst, src *Conn) {
	for {
		b, err := src.Fill(joinBytes)
		if errors.Is(err, io.EOF) {
			dst.CloseWrite()
			return
		} else if err != nil {
			_, _ = dst.Close(), src.Close()
			return
		}
		err = dst.WriteAll(b.B)
		if b.Release(); err != nil { // what dst has sent before it failed is still passed on
			return
		}
	}
}
