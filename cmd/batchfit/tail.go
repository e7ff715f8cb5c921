package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"

	"github.com/batchfit/batchfit/internal/tail"
)

type tailCommand struct {
	adminFlag
	Topic   string   `placeholder:"PATTERN" help:"Only this topic; * stands for any text."`
	Client  string   `placeholder:"PATTERN" help:"Only this client id; * stands for any text."`
	Outcome []string `placeholder:"OUTCOME" help:"Only these outcomes, such as split,flagged."`
	JSON    bool     `help:"Print JSON lines."`
}

func (c *tailCommand) Run(ctx context.Context) error {
	body, err := c.get(ctx, "/api/v1/tail?"+url.Values{"topic": {c.Topic}, "client": {c.Client}, "outcome": c.Outcome}.Encode())
	if err != nil {
		return err
	}
	defer body.Close()
	for lines := bufio.NewScanner(body); lines.Scan() && err == nil; {
		var item struct {
			tail.Line
			tail.Gap
		}
		switch err = json.Unmarshal(lines.Bytes(), &item); {
		case err != nil: // cut off
		case c.JSON:
			_, err = fmt.Println(lines.Text())
		case item.Dropped > 0:
			_, err = fmt.Printf("... %d lines were lost, as they were not read fast enough\n", item.Dropped)
		default:
			_, err = fmt.Println(item.Line)
		}
	}
	if ctx.Err() == nil {
		return errors.Join(errors.New("the proxy ended the stream"), err)
	}
	return nil
}
