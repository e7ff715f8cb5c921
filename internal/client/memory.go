package client

import (
	"context"

	"github.com/batchfit/batchfit/internal/budget"
)

// decompression is a share of the decompression budget, as a produce.Budget. The reader, the pipeline and the writer
// each have their own.
type decompression struct {
	budget.Holder
	ctx      context.Context
	maxBytes int
}

func newDecompression(c *Conn) decompression {
	return decompression{c.shared.Decompression.Holder(), c.ctx, int(c.shared.Config.MaxDecompressed)}
}

func (d *decompression) MaxBytes() int        { return d.maxBytes }
func (d *decompression) Take(bytes int) error { return d.Holder.Take(d.ctx, bytes) }
func (d *decompression) Full() bool           { return d.Held() >= d.maxBytes/2 }
